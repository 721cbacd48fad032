"""A `pooled` model in NumPy behind FastAPI, as the peer of `serve-model`. The variable MODEL names its folder."""

import json
import os
from pathlib import Path

import numpy as np
from fastapi import FastAPI, Response
from safetensors.numpy import load_file

folder = Path(os.environ["MODEL"])
weights, seen = load_file(folder / "model.safetensors"), load_file(folder / "seen.safetensors")
items = json.loads((folder / "items.json").read_text())
users = {user: row for row, user in enumerate(json.loads((folder / "users.json").read_text()))}
temperature = json.loads((folder / "model.json").read_text())["model"]["temperature"]
rows, gates, biases = weights["item.weight"], weights["gates"], weights["item.bias"]
directions = rows / (np.linalg.norm(rows, axis=1, keepdims=True) * np.float32(temperature))
# Items that are older than this add nothing to the two sums that a float could hold.
ages = np.arange(128)
decays = np.array([0.2 * 0.8**ages, 0.6 * 0.4**ages], np.float32)


async def recommend(user: str, k: int = 10) -> Response:
    history = seen["history"][seen["offsets"][users[user]] : seen["offsets"][users[user] + 1]]
    own = rows[history[::-1]]
    vector = gates[0] * own.mean(0) + (gates[1:] * (decays[:, : len(own)] @ own[: len(ages)])).sum(0)
    scores = directions @ (vector / np.linalg.norm(vector)) + biases
    scores[history] = -np.inf
    best = np.argpartition(scores, -k)[-k:]
    listed = [{"item": items[row], "score": float(scores[row])} for row in best[np.argsort(-scores[best])]]
    text = json.dumps({"user": user, "known": True, "items": listed}, separators=(",", ":"))
    return Response(text, media_type="application/json")


app = FastAPI()
app.get("/v1/recommend")(recommend)
