"""Put today's answers on record, and list what has moved: python -m tests.snapshot

Commit a change to the record by itself, and say which answer was wrong.
"""

import json

from tests.snapshot.cases import EXPECTED, cases

before = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
now = {name: answer() for name, answer in cases().items()}
for name in filter(before.__contains__, now):
    moved = [
        f"{key} {before[name].get(key)} to {new}" for key, new in now[name].items() if before[name].get(key) != new
    ]
    if moved:
        print(f"{name}: {', '.join(moved)}")
lines = (f"{json.dumps(name)}: {json.dumps(figures)}" for name, figures in now.items())
EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
