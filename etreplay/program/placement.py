"""Which device each recorded device becomes."""

import torch

CPU = torch.device("cpu")
_STAY = ("cpu", "meta")


class Placement:
    """Call it with a recorded device to get the replay's.

    A trace that mixes CPU and GPU keeps its CPU tensors there. A pure CPU trace moves whole.
    """

    def __init__(self, recorded: list[str], target: torch.device, gpus: int = 1) -> None:
        """`gpus` is how many this process may use; recorded GPUs beyond that share them."""
        self.target = target
        accelerators = [device for device in recorded if device not in _STAY]
        self.recorded_type = accelerators[0].partition(":")[0] if accelerators else "cpu"
        self.as_recorded = target.type == self.recorded_type
        self.moves_cpu = not accelerators and target.type != "cpu"
        self._devices = {"cpu": target if self.moves_cpu else CPU, "meta": torch.device("meta")}
        if target.type == "cuda":
            for position, device in enumerate(accelerators[1:], start=1):
                index = (target.index + position) % max(gpus, target.index + 1)
                self._devices[device] = torch.device("cuda", index)
            if gpus <= 1:
                self._devices.update(dict.fromkeys(accelerators, target))
        self.merged = len({self(device) for device in accelerators}) < len(accelerators)

    def __call__(self, recorded: str) -> torch.device:
        return self._devices.get(recorded, self.target)

    @property
    def devices(self) -> list[torch.device]:
        """The devices that the step may use, the target first."""
        return list(dict.fromkeys((self.target, *self._devices.values())))
