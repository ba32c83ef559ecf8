"""Run with openpi's own client on the path: asks the server at an address, as a DROID robot would."""

import sys

import numpy as np
from openpi_client import image_tools
from openpi_client.websocket_client_policy import WebsocketClientPolicy

address, seen = sys.argv[1], np.load(sys.argv[2])
request = {
    "observation/exterior_image_1_left": image_tools.resize_with_pad(seen["rgb_fixed"], 224, 224),
    "observation/wrist_image_left": image_tools.resize_with_pad(seen["rgb_wrist"], 224, 224),
    "observation/joint_position": seen["joint_positions"],
    "observation/gripper_position": seen["gripper"],
    "prompt": "pick up mug",
}
reply = WebsocketClientPolicy(address).infer(request)
assert isinstance(reply["step"], np.int64)
np.save(sys.argv[3], reply["actions"])
