"""Play an exported policy: python play.py [FILE] [ENV].

It needs neither machin nor PyTorch: pip install onnxruntime gymnasium
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the import, or it reports to Microsoft

import gymnasium
import numpy as np
import onnxruntime

path = sys.argv[1] if len(sys.argv) > 1 else "cartpole.onnx"
policy = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

with gymnasium.make(sys.argv[2] if len(sys.argv) > 2 else "CartPole-v1") as env:
    for episode in range(3):
        observation, _ = env.reset(seed=episode)
        total, ended = 0.0, False
        while not ended:
            batch = np.array([observation], env.observation_space.dtype)
            (actions,) = policy.run(["action"], {"observation": batch})
            observation, reward, terminal, truncated, _ = env.step(actions[0])
            total, ended = total + float(reward), terminal or truncated
        print(f"episode {episode}: return {total:.0f}")
