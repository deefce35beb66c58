"""Compiles every service's kernels ahead of their first use, as the image's build does."""

from sensorloop_osi import warm_up as osi
from sensorloop_preprocess import warm_up as preprocess

if __name__ == "__main__":
    osi.warm_up()
    preprocess.warm_up()
