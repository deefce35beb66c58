"""How each sort of sensor errs. osi.proto explains the numbers."""

from dataclasses import dataclass

REPORTS = {
    "moving": "moving_object",
    "stationary": "stationary_object",
    "signs": "traffic_sign",
    "lights": "traffic_light",
    "markings": "road_marking",
    "lanes": "lane_boundary",
}
"""What a sensor can report, and its field in both GroundTruth and SensorData."""


@dataclass(frozen=True)
class Quality:
    """The defaults are those of a sensor that never errs."""

    detection_probability: float = 1.0
    range_falloff: float = 0.0
    min_visible_share: float = 0.0
    full_visible_share: float = 0.0
    precipitation_loss: float = 0.0
    fog_loss: float = 0.0
    darkness_loss: float = 0.0
    range_noise: float = 0.0
    range_noise_share: float = 0.0
    azimuth_noise_deg: float = 0.0
    elevation_noise_deg: float = 0.0
    velocity_noise: float = 0.0
    yaw_noise_deg: float = 0.0
    size_noise_share: float = 0.0
    false_positives: float = 0.0
    class_confusion: float = 0.0
    track_seconds: float = 1.0


# The highest value of each number for which that is not 1.
LIMITS = {
    "range_noise": 100.0,
    "range_noise_share": 0.25,
    "azimuth_noise_deg": 10.0,
    "elevation_noise_deg": 10.0,
    "velocity_noise": 100.0,
    "yaw_noise_deg": 45.0,
    "size_noise_share": 0.3,
    "false_positives": 100.0,
    "class_confusion": 0.5,
    "track_seconds": 60.0,
}


@dataclass(frozen=True)
class Preset:
    range: float
    fov_deg: tuple[float, float]
    reports: tuple[str, ...]
    quality: Quality


PRESETS = {
    "ideal": Preset(100, (70, 30), tuple(REPORTS), Quality()),
    "camera": Preset(
        120,
        (60, 40),
        tuple(REPORTS),
        Quality(
            detection_probability=0.99,
            range_falloff=0.5,
            min_visible_share=0.15,
            full_visible_share=0.5,
            precipitation_loss=0.6,
            fog_loss=0.8,
            darkness_loss=0.6,
            range_noise=0.1,
            range_noise_share=0.03,
            azimuth_noise_deg=0.1,
            elevation_noise_deg=0.1,
            velocity_noise=0.7,
            yaw_noise_deg=3.0,
            size_noise_share=0.08,
            false_positives=0.02,
            class_confusion=0.03,
        ),
    ),
    "radar": Preset(
        200,
        (90, 20),
        ("moving", "stationary"),
        Quality(
            detection_probability=0.97,
            range_falloff=0.4,
            min_visible_share=0.05,
            full_visible_share=0.3,
            precipitation_loss=0.25,
            fog_loss=0.02,
            range_noise=0.15,
            azimuth_noise_deg=0.5,
            elevation_noise_deg=1.0,
            velocity_noise=0.1,
            yaw_noise_deg=8.0,
            size_noise_share=0.2,
            false_positives=0.1,
            class_confusion=0.15,
        ),
    ),
    "lidar": Preset(
        120,
        (360, 30),
        ("moving", "stationary"),
        Quality(
            detection_probability=0.995,
            range_falloff=0.4,
            min_visible_share=0.05,
            full_visible_share=0.25,
            precipitation_loss=0.5,
            fog_loss=0.7,
            range_noise=0.03,
            azimuth_noise_deg=0.05,
            elevation_noise_deg=0.05,
            velocity_noise=0.3,
            yaw_noise_deg=1.5,
            size_noise_share=0.04,
            false_positives=0.02,
            class_confusion=0.08,
        ),
    ),
}
