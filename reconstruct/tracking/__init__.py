"""Camera tracking and pose refinement: RGB-D ICP, keyframes, loop closure, the pose graph and exposure."""
