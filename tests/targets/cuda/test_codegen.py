"""The patches to TVM's CUDA source fail if its format changes."""

import pytest
from tvm import te

import stridec
from stridec.targets.cuda import codegen
from stridec.targets.patching import apply_patches


@pytest.fixture(scope="module")
def original_source():
    texts, x = [], te.placeholder((1000,))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            codegen, "apply_patches", lambda text, patches: texts.append(text) or apply_patches(text, patches)
        )
        stridec.build([x], te.compute((1000,), lambda i: x[i] * 0.3), target="cuda-sm90")
    return texts[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [("#define ushort", "#define u16"), ('extern "C"', "extern"), ("tvm_builtin_", "tvm_intrinsic_"), ("f/*", "f /*")],
)
def test_patch_that_does_not_match_is_an_error(original_source, old, new):
    with pytest.raises(AssertionError, match="does not match"):
        apply_patches(original_source.replace(old, new), codegen._PATCHES)
