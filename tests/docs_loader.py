"""Runs the PyTorch loader of docs/training.md, and prints each user's logit for each item."""

import json
from pathlib import Path

page = (Path(__file__).parent.parent / "docs/training.md").read_text()
code = page.split("```python\n")[1].split("```")[0]
assert len([line for line in code.splitlines() if line]) <= 10
names = {}
exec(code, names)
users, items = names["users"], names["items"]
print(json.dumps({user: dict(zip(items, names["logits"](user).tolist(), strict=True)) for user in users}))
