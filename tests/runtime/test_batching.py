"""When wgpu and Vulkan submit their gathered work."""

from cubepy.runtime.batching import Batching


class Host:
    def __init__(self):
        self.now = 0.0
        self.batching = Batching(lambda: self.now)

    def launch(self, count, apart=1e-5):
        """The numbers of the loads at which work is submitted."""
        due = []
        for n in range(1, count + 1):
            self.now += apart
            due += [n] * self.batching.is_due()
        return due

    def wait(self, seconds):
        self.now += seconds
        self.batching.caught_up()


def test_batches_grow_in_a_burst_of_work_that_has_proved_quick():
    host = Host()
    assert host.launch(3) == [1, 2, 3]
    host.wait(0.001)
    assert host.launch(100) == [1, 3, 7, 15, 31, 63, 95]
    host.wait(0.001)
    assert host.launch(1) == [1]
    assert host.launch(3, apart=0.002) == [1, 2, 3]


def test_slow_work_is_never_held_back():
    host = Host()
    host.launch(2)
    host.wait(0.001)
    host.launch(4)
    host.wait(1.0)
    assert host.launch(4) == [1, 2, 3, 4]
