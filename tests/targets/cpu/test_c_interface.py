import platform
import re
from pathlib import Path

import pytest

from stridec.targets.execution import processes
from support.fixture_modules import build_fixture_module, build_fixture_train_step
from support.tools import require_tool, run_tool

TEST_DIRECTORY = Path(__file__).parent
STRICT_FLAGS = ("-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{TEST_DIRECTORY}", "-I.")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    build_fixture_module().export(directory)
    build_fixture_module(factor=2, threads=300).export(directory, "twice")
    build_fixture_module().export(directory, "mapped", weights="file")
    build_fixture_module().export(directory, "bare", libc="none")
    build_fixture_train_step().export(directory, "train")
    build_fixture_train_step().export(directory, "train_mapped", weights="file")
    return directory


def compile_and_run(directory, source, *arguments, compiler=("gcc", "-std=c99", "-x", "c")):
    (directory / "main.txt").write_text(f'#define _POSIX_C_SOURCE 200809L\n#include "fixture_check.h"\n{source}')
    run_tool(
        *compiler, *STRICT_FLAGS, "main.txt", "-x", "none", *arguments, "-lm", "-pthread", "-o", "main", cwd=directory
    )
    run_tool("./main", cwd=directory)


WORKSPACE = "static char workspace[1 << 16] __attribute__((aligned(64)));"


@pytest.mark.parametrize("library", [("-static", "libmodel.a"), ("-L.", "-lmodel", "-Wl,-rpath,$ORIGIN")])
def test_the_library_is_callable_from_c99(exports, library):
    source = f"""#include "model.h"
    {WORKSPACE}
    int main(void) {{
      const int shape[MODEL_INPUT0_RANK] = MODEL_INPUT0_SHAPE;
      CHECK(shape[0] == 13 && shape[1] == 16 && MODEL_OUTPUT0_BYTES == SIZE * sizeof(MODEL_OUTPUT0_TYPE));
      fixture_tensors t;
      fill_inputs(&t, 1);
      CHECK(model_run(t.x, t.b, t.y, &t.total, workspace, NULL) == 0 && is_correct(&t, 1));
      stridec_pool *pool = stridec_pool_create(2);
      fill_inputs(&t, 2);
      CHECK(model_run(t.x, t.b, t.y, &t.total, workspace, pool) == 0 && is_correct(&t, 1));
      stridec_pool_destroy(pool);
      CHECK(model_run(t.x, NULL, t.y, &t.total, workspace, NULL) == STRIDEC_BAD_ARGUMENT);
      CHECK(model_run(t.x, t.b, t.y, &t.total, workspace + 16, NULL) == STRIDEC_BAD_ARGUMENT);
      CHECK(model_run(t.x, t.b, t.y, &t.total, NULL, NULL) == STRIDEC_BAD_ARGUMENT);
      return 0;
    }}"""
    compile_and_run(exports, source, *library)


@pytest.mark.parametrize(
    "libraries",
    [
        ("libmodel.a", "libtwice.a"),
        ("-Wl,--whole-archive", "libmodel.a", "libtwice.a", "-Wl,--no-whole-archive"),
        ("libmodel.so", "libtwice.so", "-Wl,-rpath,$ORIGIN"),
    ],
)
def test_two_models_and_one_pool_in_one_cpp_program(exports, libraries):
    source = f"""#include "model.h"
    #include "twice.h"
    {WORKSPACE}
    int main() {{
      stridec_pool *pool = stridec_pool_create(3);
      fixture_tensors t;
      fill_inputs(&t, 1);
      CHECK(model_run(t.x, t.b, t.y, &t.total, workspace, pool) == 0 && is_correct(&t, 1));
      CHECK(twice_run(t.x, t.b, t.y, &t.total, workspace, pool) == 0 && is_correct(&t, 2));
      stridec_pool_destroy(pool);
    }}"""
    compile_and_run(exports, source, *libraries, compiler=("g++", "-std=c++11", "-x", "c++"))


def test_a_pool_can_wrap_the_caller_s_parallel_for_and_a_run_fits_a_small_stack(exports):
    source = f"""#include <string.h>
    #include <pthread.h>
    #include "twice.h"
    {WORKSPACE}
    static char stack[1 << 20] __attribute__((aligned(4096)));
    static int counts[4], calls;
    static char *top;
    static void run_reversed(void *context, int count, void (*work)(void *, int), void *job) {{
      ((int *)context)[calls++] = count;
      while (count--) work(job, count);
    }}
    static void *run(void *t_) {{
      fixture_tensors *t = t_;
      stridec_pool pool = {{run_reversed, counts, 100}};
      top = (char *)&pool;
      CHECK(twice_run(t->x, t->b, t->y, &t->total, workspace, &pool) == 0);
      return NULL;
    }}
    int main(void) {{
      fixture_tensors t;
      pthread_t thread;
      pthread_attr_t attributes;
      fill_inputs(&t, 3);
      memset(stack, 0x5a, sizeof stack);
      pthread_attr_init(&attributes);
      pthread_attr_setstack(&attributes, stack, sizeof stack);
      CHECK(!pthread_create(&thread, &attributes, run, &t) && !pthread_join(thread, NULL) && is_correct(&t, 2));
      CHECK(calls == 2 && counts[0] == 13 && counts[1] == 100); /* the step of one task ran inline */
      char *lowest_used = stack;
      while (*lowest_used == 0x5a) lowest_used++;
      CHECK(top - lowest_used < 32 * 1024); /* half of the limit is left to the kernels */
      return 0;
    }}"""
    compile_and_run(exports, source, "libtwice.a")


def test_weights_can_be_mapped_from_their_file(exports):
    source = f"""#include <fcntl.h>
    #include <sys/mman.h>
    #include "mapped.h"
    {WORKSPACE}
    int main(void) {{
      int file = open("mapped.weights", O_RDONLY);
      void *weights = mmap(NULL, MAPPED_WEIGHTS_BYTES, PROT_READ, MAP_SHARED, file, 0);
      fixture_tensors t;
      fill_inputs(&t, 1);
      CHECK(mapped_run(weights, t.x, t.b, t.y, &t.total, workspace, NULL) == 0 && is_correct(&t, 1));
      return 0;
    }}"""
    compile_and_run(exports, source, "libmapped.a")


def test_a_training_step_keeps_its_state_in_the_caller_s_memory(exports):
    source = f"""#include <string.h>
    #include "train.h"
    {WORKSPACE}
    static float state[TRAIN_STATE_BYTES / 4] __attribute__((aligned(64)));
    int main(void) {{
      float x = 2, loss;
      memset(state, 0xff, sizeof state);
      CHECK(train_init(state) == 0);
      CHECK(train_step(state, &x, TRAIN_LEARNING_RATE, &loss, workspace, NULL) == 0 && loss == 16);
      CHECK(train_step(state, &x, 3, &loss, workspace, NULL) == 0 && loss == 15);
      CHECK(state[TRAIN_STATE0_OFFSET / 4] == 9 && state[TRAIN_STATE1_OFFSET / 4] == 2);
      CHECK(train_step(state + 1, &x, 3, &loss, workspace, NULL) == STRIDEC_BAD_ARGUMENT);
      return 0;
    }}"""
    compile_and_run(exports, source, "libtrain.a")


def list_symbols(directory, *arguments):
    return set(re.findall(r"^[0-9a-f ]+ \w (\w+)", run_tool("nm", *arguments, cwd=directory), re.MULTILINE))


def test_the_shared_library_exports_only_its_interface(exports):
    public = {"model_run", "model_run_steps", "model_weights", "stridec_pool_create", "stridec_pool_destroy"}
    assert list_symbols(exports, "--dynamic", "--defined-only", "libmodel.so") == public


def test_a_run_has_no_external_calls_and_one_global(exports, tmp_path):
    run_tool("ar", "x", exports / "libmodel.a", "model.o", cwd=tmp_path)
    assert list_symbols(tmp_path, "--undefined-only", "model.o") <= {"getauxval"}
    assert re.findall(r" [bB] (\S+)", run_tool("nm", "model.o", cwd=tmp_path)) == ["has_instructions.cached_result"]


@pytest.mark.parametrize("target", ["x86-avx2", "raspberry-pi-5", "armv7-neon"])
@pytest.mark.parametrize("weights", ["embedded", "file"])
def test_a_freestanding_library_links_without_dependencies(tmp_path, target, weights):
    build_fixture_module(target).export(tmp_path, libc="none", weights=weights)
    assert "does not check the processor" in (tmp_path / "model.h").read_text()
    run_tool(processes.ZIG, "ld.lld", "--entry=model_run", "--whole-archive", "libmodel.a", cwd=tmp_path)


@pytest.mark.parametrize("name", ["model", "mapped", "bare", "train", "train_mapped"])
def test_the_example_builds_with_the_pkg_config_flags(exports, name):
    flags = run_tool("pkg-config", "--cflags", "--libs", name, env={"PKG_CONFIG_PATH": str(exports)}).split()
    run_tool("gcc", "-std=c99", *STRICT_FLAGS, f"{name}_example.c", *flags, "-o", "example", cwd=exports)
    expected = "loss[0] = 16\n" if "train" in name else "output0[0] = 0\noutput1[0] = 0\n"
    assert run_tool("./example", cwd=exports) == expected


def test_tensor_names_are_escaped_in_c_sources(tmp_path):
    names = ('*/ #error "out" /*', "line\n#error out\\", "??/\r\0ü\u202e", "int")
    build_fixture_module(names=names).export(tmp_path, "stdio")
    run_tool("gcc", "-std=c99", *STRICT_FLAGS[:4], "stdio_example.c", "libstdio.a", "-pthread", cwd=tmp_path)
    assert (tmp_path / "stdio.h").read_text().isascii()


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_runtime_passes_the_sanitizers(tmp_path, sanitizers):
    cc = [require_tool("gcc"), f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    build_fixture_module(cc=cc).export(tmp_path, cc=" ".join(cc))
    run_tool(
        *cc, *STRICT_FLAGS, TEST_DIRECTORY / "pool_stress.c", "libmodel.a", "-pthread", "-o", "stress", cwd=tmp_path
    )
    # GCC 12's sanitizers do not support the wider address randomisation of recent kernels.
    assert run_tool("setarch", platform.machine(), "--addr-no-randomize", "./stress", cwd=tmp_path) == ""
