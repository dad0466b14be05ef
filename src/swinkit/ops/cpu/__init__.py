from swinkit.ops.reference import window_attention
def takes_attention(qkv, window): return False
def steps_for(x): return None
def kernel_name(): return "reference"
