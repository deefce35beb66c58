"""Preprocessing: camera frames in, tensors out. It also works in the caller's process."""

from sensorloop_preprocess.preprocessor import Preprocessor

__all__ = ["Preprocessor"]
