from functools import cache
from unittest.mock import MagicMock

import pytest

from elm.errors import ElmError
from elm.ops.native import library


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A stand-in that counts its calls, since a real build takes many seconds."""
    script = tmp_path / "cxx"
    script.write_text(f'#!/bin/sh\necho >> {tmp_path}/calls\nfor last; do :; done\necho "a library" > "$last"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("ELM_CACHE", str(tmp_path / "cache"))
    return lambda: len((tmp_path / "calls").read_text())


@pytest.mark.parametrize("damaged", [b"", b"a lib", b"a librarx\n"])
def test_a_damaged_library_is_built_again(compiler, damaged):
    path = library._build("portable")
    assert library._build("portable") == path and compiler() == 1
    path.write_bytes(damaged)
    assert library._build("portable").read_bytes() == b"a library\n" and compiler() == 2


@pytest.mark.parametrize(("floats", "message"), [(False, "uses XLA"), (True, "keeps activations exact")])
def test_wrong_products_give_way_with_a_notice(monkeypatch, capsys, floats, message):
    wrong = MagicMock(elm_products_are_right=lambda rounded: floats and not rounded)
    monkeypatch.setattr(library.ctypes, "CDLL", lambda _: wrong)
    monkeypatch.setattr(library.jax, "ffi", MagicMock())
    for name in ("_load", "_integers_are_right"):
        monkeypatch.setattr(library, name, cache(getattr(library, name).__wrapped__))
    assert library.available("cpu") == floats
    assert not library.has_integer_products()
    assert message in capsys.readouterr().err


def test_the_compiler_may_be_a_command_of_several_words(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", f"sh {tmp_path}/cxx")
    assert library._build("portable").read_bytes() == b"a library\n"


def test_a_failed_build_shows_the_compilers_error(compiler, tmp_path):
    message = "simd.h:3: fatal error: cstdint: No such file"
    (tmp_path / "cxx").write_text(f"#!/bin/sh\necho '{message}' >&2\necho compilation terminated. >&2\nexit 1\n")
    with pytest.raises(ElmError, match=message):
        library._build("portable")


def test_a_cache_that_cannot_be_made_is_named(compiler, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(ElmError, match=r"cannot be made: Not a directory\. Set ELM_CACHE"):
        library._build("portable")


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("ELM_KERNELS", "avx512", "lacks avx512bw"), ("ELM_CXXFLAGS", "-I'a", "ELM_CXXFLAGS cannot be split")],
)
def test_a_setting_that_cannot_work_falls_back_to_xla(compiler, monkeypatch, capsys, variable, value, cause):
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(library, "cpu_features", lambda: frozenset({"avx2", "fma"}))
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    assert not library.available("cpu")
    assert cause in " ".join(capsys.readouterr().err.split())
