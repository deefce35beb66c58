import cv2
import pytest


@pytest.fixture(scope="session")
def road(real_data):
    """A real highway frame, at half its size."""
    return cv2.pyrDown(cv2.imread(str(real_data / "driving/udacity_720p/test1.jpg")))
