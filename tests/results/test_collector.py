import gc
import weakref

from etreplay.core.collector import long_lived


class Cycle:
    def __init__(self):
        self.itself = self


def test_earlier_garbage_is_freed_and_not_kept_with_what_lasts():
    gc.collect()
    garbage = weakref.ref(Cycle())
    with long_lived():
        pass
    assert garbage() is None and gc.isenabled()


def test_objects_that_the_program_froze_stay_frozen():
    gc.freeze()
    try:
        with long_lived():
            pass
        assert gc.get_freeze_count() > 1000
    finally:
        gc.unfreeze()
