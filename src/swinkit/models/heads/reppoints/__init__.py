"""RepPointsV2 (Chen et al. 2020): a one-stage detector in which each cell describes an object by nine points."""
