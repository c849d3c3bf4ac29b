import random

from elm.report.charts import BOTTOM, LEFT, RIGHT, TOP, Series, chart


def test_points_stay_in_the_frame_and_labels_differ_at_any_scale():
    dice = random.Random(0)
    for _ in range(500):
        centre, spread = dice.choice([0, 1, -1]) * 10 ** dice.uniform(-9, 9), dice.choice([0, 1e-9, 1e-3, 1, 100])
        points = [(step + 1, centre * (1 + spread * dice.random())) for step in range(dice.randint(1, 6))]
        drawn = chart("Loss", [Series("a", points)])
        assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in drawn.lines[0].points)
        labels = [label for _, label in drawn.y_ticks]
        assert 2 <= len(set(labels)) == len(labels) <= 8, (points, labels)
