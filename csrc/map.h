// The tokens of a batch, or of those of its images that drop path keeps.
#pragma once

#include "simd.h"

struct Map {
    char* data;  // (images, image_tokens, width)
    Index width, is_bf16;
    const Index* images;   // the ones that count; null: all
    const float* factors;  // drop path's, for each image that counts; null: ones
    Index image_tokens;

    // Tokens are counted through the images that count, and rows through all of them.
    Index row(Index token) const {
        return images ? images[token / image_tokens] * image_tokens + token % image_tokens : token;
    }
    float factor(Index token) const { return factors ? factors[token / image_tokens] : 1; }

    Index value_bytes() const { return is_bf16 ? 2 : 4; }
    template <class T = float> T* at(Index token, Index channel = 0) const {
        return reinterpret_cast<T*>(data + (row(token) * width + channel) * value_bytes());
    }
};
