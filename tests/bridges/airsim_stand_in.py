"""Answers as AirSim and its forks do, since Unreal cannot run here.

As rpclib, it tells methods apart by their count of arguments, and refuses a struct of the wrong
form. Its tests prove the Cosys dialect with the real client.
"""

import contextlib
import json
import math
import socket
import socketserver
import threading
import time
from collections import Counter

import cv2
import msgpack
import numpy as np

from sensorloop.media.encode import to_exr
from sensorloop.media.video_encoder import SoftwareEncoder, tagged

WIDTH, HEIGHT = 128, 64
PALETTE = {0: (0, 0, 0), 1: (153, 108, 6), 42: (10, 200, 90)}
STRANGE_COLOUR = (1, 2, 3)
SCENE_BGR = (200, 100, 30)
TARGET_BOX = (20, 10, 50, 40)
DEPTH = np.linspace(1, 90, WIDTH * HEIGHT, dtype=np.float32).reshape(HEIGHT, WIDTH)
ZERO_NS = 1_000 * 10**9
PERIODS_NS = {"imu": 3_000_000, "gps": 100_000_000, "lidar": 50_000_000, "camera": 10_000_000}


class StandIn:
    """`dialect` is airsim, colosseum or cosys; `nvenc` is None in a build without bitstreams."""

    def __init__(self, dialect, nvenc=None, port=0, settings=None):
        self.dialect, self.nvenc, self.settings = dialect, nvenc, settings or {}
        self.calls, self.bitstreams = Counter(), set()
        self.target_id, self.gps_flags, self.blank_frames = 1, (True, 3), 0
        self.rendering = threading.Event()
        self.rendering.set()
        self._started, self._sockets, stand_in = time.monotonic_ns(), [], self

        class Server(socketserver.ThreadingTCPServer):
            allow_reuse_address = daemon_threads = True

            def finish_request(self, request, _):
                stand_in._sockets.append(request)
                with contextlib.suppress(OSError):
                    stand_in._serve(request)

        self._server = Server(("127.0.0.1", port), None)
        self.port = self._server.server_address[1]
        self.address = f"127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.rendering.set()

    def _serve(self, connection):
        whose = 1 if self.dialect == "cosys" else 2
        methods = {
            ("ping", 0): lambda: True,
            ("getSettingsString", 0): lambda: json.dumps(self.settings),
            ("simGetImages", 1 + whose): lambda requests, *_: list(map(self._image, requests)),
            ("simGetCameraInfo", 1 + whose): self._camera_info,
            ("simSetSegmentationObjectID", 3): self._set_id,
            ("getImuData", 2): self._imu,
            ("getGpsData", 2): self._gps,
            ("getLidarData", 2): self._lidar,
        }
        if self.nvenc is not None:
            methods["simGetImagesEncoded", 3] = lambda asked, *_: list(map(self._encoded, asked))
        unpacker = msgpack.Unpacker()
        while data := connection.recv(1 << 16):
            unpacker.feed(data)
            for _, number, name, arguments in unpacker:
                self.calls[name] += 1
                error, result = f"rpclib: server could not find function '{name}'", None
                if method := methods.get((name, len(arguments))):
                    try:
                        error, result = None, method(*arguments)
                    except (TypeError, ValueError) as cause:
                        error = f"rpclib: function '{name}' threw an exception: {cause}"
                # All its floats have 32 bits, but for a latitude and a longitude.
                single = name != "getGpsData"
                connection.sendall(
                    msgpack.packb([1, number, error, result], use_single_float=single)
                )

    def _struct(self, **fields):
        return list(fields.values()) if self.dialect == "colosseum" else fields

    def _members(self, request, names):
        if isinstance(request, list) != (self.dialect == "colosseum"):
            raise TypeError("std::bad_cast")
        members = request if isinstance(request, list) else [request[n] for n in names.split()]
        if members[0] not in ("0", "front", "rear"):
            raise ValueError("map::at")
        return members

    def _stamp(self, sensor):
        return (
            ZERO_NS
            + (time.monotonic_ns() - self._started) // PERIODS_NS[sensor] * PERIODS_NS[sensor]
        )

    def _vector(self, x, y, z):
        return self._struct(x_val=float(x), y_val=float(y), z_val=float(z))

    def _yawed(self, yaw):
        return self._struct(w_val=math.cos(yaw / 2), x_val=0.0, y_val=0.0, z_val=math.sin(yaw / 2))

    def _pose(self):
        """10 m north of the start and 2 m up, facing east."""
        return self._struct(position=self._vector(10, 0, -2), orientation=self._yawed(math.pi / 2))

    def _camera_info(self, *_):
        return self._struct(pose=self._pose(), fov=90.0, proj_mat=self._struct(matrix=[]))

    def _set_id(self, mesh, number, _):
        self.target_id = number if mesh == "Drone" else self.target_id
        return mesh == "Drone"

    def _imu(self, *_):
        return self._struct(
            time_stamp=self._stamp("imu"),
            orientation=self._yawed(0),
            angular_velocity=self._vector(0, 0, 0.5),
            linear_acceleration=self._vector(1, 2, -9.75),
        )

    def _gps(self, *_):
        gnss = self._struct(
            geo_point=self._struct(latitude=47.641468, longitude=-122.140165, altitude=122.0),
            eph=0.1,
            epv=0.1,
            velocity=self._vector(0, -3, 0),
            fix_type=self.gps_flags[1],
            time_utc=0,
        )
        return self._struct(time_stamp=self._stamp("gps"), gnss=gnss, is_valid=self.gps_flags[0])

    def _lidar(self, *_):
        """30 points, each 5 m ahead, 1 m to the left and 2 m below."""
        local = self.dialect == "cosys" or "SensorLocalFrame" in json.dumps(self.settings)
        cloud, more = (
            [5.0, -1.0, 2.0] * 30 if local else [11.0, 5.0, 0.0] * 30,
            {"segmentation": [0] * 30},
        )
        if self.dialect == "cosys":
            cloud, more = (
                [*cloud, 0.0, 0.0, 0.0],
                {"groundtruth": ["Ground"] * 30 + ["out_of_range"]},
            )
        return self._struct(
            time_stamp=self._stamp("lidar"), point_cloud=cloud, pose=self._pose(), **more
        )

    def picture(self, image_type):
        """BGR."""
        if image_type == 0:
            return np.full((HEIGHT, WIDTH, 3), SCENE_BGR, np.uint8)
        labels, (left, top, right, bottom) = np.zeros((HEIGHT, WIDTH, 3), np.uint8), TARGET_BOX
        labels[top:bottom, left:right] = PALETTE[self.target_id][::-1]
        labels[-1, :7] = STRANGE_COLOUR
        return labels

    def _image(self, request):
        names = "camera_name image_type pixels_as_float compress"
        camera, kind, as_float, compress = self._members(request, names)
        self.rendering.wait()
        blank, self.blank_frames = self.blank_frames > 0, self.blank_frames - 1
        pixels, cosys = self.picture(kind), self.dialect == "cosys"
        data = cv2.imencode(".png", pixels)[1] if compress else pixels[..., :: -1 if cosys else 1]
        return self._struct(
            image_data_uint8=b"\0" if as_float or blank else data.tobytes(),
            image_data_float=DEPTH.ravel().tolist() if as_float else [0.0],
            camera_position=self._vector(0, 0, 0),
            camera_name=camera,
            camera_orientation=self._yawed(0),
            time_stamp=self._stamp("camera"),
            message="",
            pixels_as_float=as_float,
            compress=compress,
            width=0 if blank else WIDTH,
            height=0 if blank else HEIGHT,
            image_type=kind,
            **({"annotation_name": ""} if cosys else {}),
        )

    def _encoded(self, request):
        camera, kind, mode, lossless, quantiser, _, layout = self._members(request, "")
        if not self.nvenc:
            bitstream = b""
        elif mode == 4:
            bitstream = to_exr(DEPTH)
        elif lossless and (mode, layout) == (2, 2):
            encoder = SoftwareEncoder("hevc", WIDTH, HEIGHT, ["lossless=1"], layout="yuv444p")
            planes = np.ascontiguousarray(self.picture(kind).transpose(2, 0, 1)[[1, 0, 2]])
            bitstream = tagged(encoder.encode(planes, True)[0], "hevc", "identity", "full")
        else:
            encoder = SoftwareEncoder(
                ("h264", "hevc")[mode - 1], WIDTH, HEIGHT, [f"qp={quantiser}"]
            )
            planes = cv2.cvtColor(self.picture(kind), cv2.COLOR_BGR2YUV_I420)
            bitstream = encoder.encode(planes, True)[0]
        self.bitstreams.add(bitstream)
        return self._struct(
            bitstream=bitstream,
            camera_name=camera,
            camera_position=self._vector(0, 0, 0),
            camera_orientation=self._yawed(0),
            time_stamp=self._stamp("camera"),
            message="" if self.nvenc else "NVENC unavailable",
            width=WIDTH,
            height=HEIGHT,
            image_type=kind,
            encode_mode=mode,
            pix_fmt=layout,
            encoded_size=len(bitstream),
        )
