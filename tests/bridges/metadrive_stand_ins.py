"""Runs `sensorloop bridge metadrive` with plain stand-ins for MetaDrive's downloaded assets.

The engine, its cameras and their shaders are the real ones. A vehicle is drawn as a small red
square at the centre of its box.
"""

import sys
from functools import partialmethod

from direct.showbase.Loader import Loader
from metadrive.component.vehicle.base_vehicle import BaseVehicle
from metadrive.engine.asset_loader import AssetLoader
from panda3d.core import CardMaker, NodePath, PNMImage, Texture

from sensorloop.bridges.simulators.metadrive import presets
from sensorloop.bridges.simulators.metadrive.bridge import MetaDrive
from sensorloop_cli.main import main


def grey_texture(*_, **__):
    image, texture = PNMImage(4, 4), Texture()
    image.fill(0.5)
    texture.load(image)
    return texture


def draw(vehicle):
    card = CardMaker("vehicle")
    card.setFrame(-0.3, 0.3, -0.3, 0.3)
    square = vehicle.origin.attachNewNode(card.generate())
    square.setZ(vehicle.HEIGHT / 2)
    square.setColor(1, 0, 0, 1)
    square.setTwoSided(True)
    square.setShaderOff(9)
    square.setLightOff(9)


Loader.loadTexture, Loader.loadModel = grey_texture, lambda *_, **__: NodePath("nothing")
BaseVehicle._add_visualization = draw
AssetLoader.asset_path = AssetLoader.asset_path.parent / "shaders"
config = {"show_terrain": False, "show_skybox": False, "preload_models": False}
MetaDrive.__init__ = partialmethod(MetaDrive.__init__, config=config)
cameras = presets.PRESETS["cameras"].cameras
presets.PRESETS["cameras"] = presets.Sensors(
    tuple(c._replace(width=480, height=270) for c in cameras), 2
)
sys.argv[1:1] = "bridge", "metadrive"
main()
