from elm.quant.allocation import Loss, worth_more_bits

SIZES = {"v": 2, "up": 20, "down": 20}


def chosen(**errors):
    """Ten layers, in which each weight loses 1 unless `errors` says otherwise for its matrix or its kind."""
    return worth_more_bits(
        [
            Loss(f"{kind}{layer}", kind, layer, size, size * errors.get(f"{kind}{layer}", errors.get(kind, 1)))
            for layer in range(10)
            for kind, size in SIZES.items()
        ]
    )


def test_even_losses_earn_no_more_bits():
    assert chosen() == chosen(v=1.5) == worth_more_bits([]) == []


def test_the_end_layers_are_judged_alone_and_the_others_together():
    assert chosen(down9=4) == ["down9"]
    assert chosen(v4=5) == []
    assert chosen(v4=20) == [f"v{layer}" for layer in range(1, 9)]


def test_those_that_lose_most_fill_the_room():
    assert chosen(up0=5, down9=6, v0=4) == ["down9", "v0"]
