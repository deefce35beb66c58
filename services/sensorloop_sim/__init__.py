"""A small simulator: a highway as OSI ground truth, and sensors that agree with it."""
