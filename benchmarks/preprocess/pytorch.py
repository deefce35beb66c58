"""The peer on a GPU: the same chain in PyTorch, with pinned memory and a stream for each camera."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from benchmarks.preprocess.opencv import undistortion_maps
from sensorloop import Channel
from sensorloop_preprocess.plan import Plan
from sensorloop_preprocess.stages.colour import Light


class Chain:
    """Planes of float32 throughout. Each call returns when its work is done."""

    def __init__(self, camera: Channel, plan: Plan, device: str = "cuda") -> None:
        def tensor(values: Any) -> Any:
            return torch.tensor(np.array(values), dtype=torch.float32, device=device)

        self._chain, self._device = plan.chain, device
        self._light = Light(camera, plan.chain.white_balance)
        last = np.array([camera.width, camera.height]) - 1
        self._grid = tensor(2 * np.dstack(undistortion_maps(camera))[None] / last - 1)
        binomial = np.array([1, 4, 6, 4, 1]) / 16
        self._blur = tensor(np.tile(np.outer(binomial, binomial), (3, 1, 1, 1)))
        mean, std = (
            tensor(v).view(1, 3, 1, 1) for v in (plan.chain.tensor.mean, plan.chain.tensor.std)
        )
        self._factors, self._offsets = 1 / (255 * std), -mean / std
        on_gpu = device == "cuda"
        self._stream = torch.cuda.Stream() if on_gpu else None
        self._staged = torch.empty(camera.pixel_shape, dtype=torch.uint8, pin_memory=on_gpu)
        self._previous: Any = None
        if on_gpu:
            torch.cuda.synchronize()

    def __call__(self, frame: NDArray[Any]) -> dict[str, Any]:
        with (
            torch.inference_mode(),
            torch.cuda.stream(self._stream) if self._stream else nullcontext(),
        ):
            self._staged.numpy()[...] = frame
            pixels = self._staged.to(self._device, non_blocking=True).permute(2, 0, 1)[None]
            picture = functional.grid_sample(pixels.float(), self._grid, align_corners=True)
            outputs = self._outputs(self._balanced(self._temporal(picture)))
            if self._stream:
                self._stream.synchronize()
        return outputs

    def _temporal(self, picture: Any) -> Any:
        if self._previous is not None:
            settings = self._chain.temporal
            apart = (picture - self._previous).abs_().mean(1, keepdim=True)
            share = apart.div_(settings.motion_threshold).sub_(1).clamp_(0, 1)
            picture = torch.lerp(
                self._previous, picture, share.mul_(1 - settings.alpha).add_(settings.alpha)
            )
        self._previous = picture
        return picture

    def _balanced(self, picture: Any) -> Any:
        grid = picture[0, :, :: self._light.step, :: self._light.step]
        gains = self._light.gains(grid.round().permute(1, 2, 0).byte().cpu().numpy())
        return (picture * picture.new_tensor(gains).view(1, 3, 1, 1)).clamp_(max=255)

    def _outputs(self, picture: Any) -> dict[str, Any]:
        outputs, level, size = {}, picture, self._chain.resize
        for number in range(self._chain.pyramid.levels):
            level = functional.conv2d(
                functional.pad(level, [2] * 4, "reflect"), self._blur, stride=2, groups=3
            )
            outputs[f"gaussian{number + 1}"] = (
                level[0].permute(1, 2, 0).round().byte().contiguous().cpu().numpy()
            )
        height = picture.shape[2] * size.width // picture.shape[3]
        small, bar = (
            functional.interpolate(picture, (height, size.width), mode="bilinear"),
            (size.height - height) // 2,
        )
        boxed = functional.pad(small.flip(1), [0, 0, bar, bar], value=size.fill)
        return outputs | {"tensor": torch.addcmul(self._offsets, boxed, self._factors)}
