"""`train`, with every step on one batch that is already on the device: `python -m benchmarks.speed.ceiling FLAG…`."""

from collections.abc import Iterable, Iterator
from typing import Any

from kiln.cli import train_main


def repeat_one_batch() -> None:
    from kiln.data.loader import Loader, read_batch
    from kiln.data.sampler import lengths_of
    from kiln.trainer.device import Device

    class OneBatch(Loader):
        def __init__(self, device: Device) -> None:
            super().__init__(workers=0, prefetch=0)
            self._device = device

        def batches(self, source: Any, steps: Iterable[Any], trial: Any = None) -> Iterator[Any]:
            steps, lengths = list(steps), lengths_of(source)
            if lengths is not None:  # use the batch whose padded length is closest to the mean
                steps.sort(key=lambda step: abs(lengths[step.indexes].max() - lengths.mean()))
            batch = self._device.upload(read_batch(source, steps[0]))
            yield from [batch] * len(steps)

    Device.loader = lambda device: OneBatch(device)


if __name__ == "__main__":
    repeat_one_batch()
    train_main()
