"""What a recorder leaves for TensorBoard, as TensorBoard itself reads it."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.training.metrics import Recorder


def test_a_record_is_on_the_board_as_soon_as_it_is_written(tmp_path):
    run = RunFolder(tmp_path)
    with Recorder(run, start=0, steps=20) as recorder:
        for step in range(21):
            recorder.write({"step": step, "loss": step / 2})
            events = EventAccumulator(str(run.tensorboard)).Reload().Scalars("loss")
            assert [(x.step, x.value) for x in events] == [(n, n / 2) for n in range(step + 1)]
