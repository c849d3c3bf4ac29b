import pytest

from elm.config import TrainerConfig
from elm.train.schedule import Schedule


@pytest.mark.parametrize(
    ("per_epoch", "steps"), [(1, [10, 20, 25]), (3, [4, 7, 10, 14, 17, 20, 24, 25]), (99, range(1, 26))]
)
def test_counts_for_each_epoch_are_spread_over_it_and_reach_its_end(per_epoch, steps):
    config = TrainerConfig(num_train_epochs=2.5, evaluations_per_epoch=per_epoch, saves_per_epoch=per_epoch)
    schedule = Schedule(config, 10)
    for is_due in (schedule.evaluates, schedule.saves):
        assert list(filter(is_due, range(1, 26))) == list(steps)


def test_the_rate_rises_for_a_share_of_the_steps_and_falls_to_its_floor():
    config = TrainerConfig(learning_rate=1, scheduler="linear", warmup_ratio=0.15, min_learning_rate_ratio=0.2)
    rates = map(Schedule(config, 10).learning_rate, range(11))
    assert list(rates) == pytest.approx([0, 0.5, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2])
