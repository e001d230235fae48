"""Reading a recording with nothing but json, as another tool would."""

import json


class Recorded:
    def __init__(self, folder, rank=0):
        self.resources = folder / f"rank{rank}.et_resources"
        self.sidecar = json.loads((folder / f"rank{rank}.recording.json").read_text())
        self.nodes = nodes_of(folder / f"rank{rank}.et.json")

    def named(self, name):
        return [node for node in self.nodes if node["name"] == name]

    def saved(self, name, kind):
        """What the sidecar holds of this kind, for each node of this name."""
        return [self.sidecar["nodes"].get(str(node["id"]), {}).get(kind) for node in self.named(name)]

    def labels(self, prefix):
        return [node["name"] for node in self.nodes if node["name"].startswith(prefix)]


def nodes_of(path):
    return sorted(json.loads(path.read_text())["nodes"], key=lambda node: node["id"])


def attribute(node, name):
    return next(attr["value"] for attr in node["attrs"] if attr["name"] == name)


def listing(folder):
    """Without the resources folder, where the observer puts whatever earlier tests have compiled."""
    return sorted(path.name for path in folder.iterdir() if not any(path.glob("*.py")) or path.name[0] == ".")


def files_of(*ranks):
    return [f"rank{rank}.{kind}.json" for rank in ranks for kind in ("et", "kineto", "recording")]
