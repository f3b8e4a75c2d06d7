"""The patches to TVM's LLVM IR fail if its format changes."""

import pytest
from tvm import te

import stridec
from stridec.targets.cpu import codegen


@pytest.fixture(scope="module")
def original_ir():
    texts, patch = [], codegen.apply_patches
    x = te.placeholder((1000,), "int32")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(codegen, "apply_patches", lambda text, patches: texts.append(text) or patch(text, patches))
        stridec.build([x], te.compute((1000,), lambda i: x[i] + x[i]), target="x86-sse2", threads=1)
    return texts[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("define dllexport", "define dso_local dllexport"),
        ("define weak", "define linkonce"),
        ("icmp slt", "icmp samesign ult"),
        ("i32 1048576", "i32 2000"),
        ("add nsw <", "add nusw <"),
        ("#dbg_", "call void @llvm.dbg."),
        ("Debug Info Version", "Debug Version"),
        ("target-cpu", "cpu"),
    ],
)
def test_patch_that_does_not_match_is_an_error(original_ir, old, new):
    with pytest.raises(AssertionError, match="does not match"):
        codegen.apply_patches(original_ir.replace(old, new), codegen._PATCHES)
