"""Links a program's kernels, its weights and the C runtime into libraries and an executable."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from stridec.targets.artifact import sources
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.program import Program
from stridec.targets.cpu.description import can_run_on_cortex_a53
from stridec.targets.cpu.machine_code import MachineCode
from stridec.targets.cpu.sources import render_model_source, render_pool_source
from stridec.targets.cpu.toolchain import FIX_ERRATUM_843419, Toolchain
from stridec.targets.errors import Error
from stridec.targets.execution import processes

# Code addresses the data after the weights with 32-bit offsets.
_MAX_EMBEDDED_BYTES = 2_000_000_000

# A reference to a compiler runtime builtin, such as __aeabi_idiv.
_BUILTIN_REFERENCE = re.compile(rb"\0__[a-z]\w+\0")


def link_runner(program: Program, code: MachineCode, manifest: Manifest, directory: Path) -> None:
    """Create `manifest.runner_files` in `directory`."""
    linker = Linker(program, code, manifest, directory)
    if not manifest.has_static_runner:
        linker.link_shared_library()
    linker.link_runner()
    (directory / manifest.weights_file).write_bytes(program.weights)


def link_export(program: Program, code: MachineCode, manifest: Manifest, directory: Path, cc: str | None) -> list[str]:
    """Create the files of an export in `directory`, and return their names."""
    linker, name = Linker(program, code, manifest, directory, cc), manifest.name
    files = [linker.create_static_library(), *manifest.weights_files]
    if manifest.libc != "none":
        files += [linker.link_shared_library(), linker.link_runner()]
    if manifest.weights == "file":
        (directory / manifest.weights_file).write_bytes(program.weights)
    templates = {
        f"{name}.h": "model.h.j2",
        f"{name}_example.c": "example.c.j2",
        f"{name}Config.cmake": "Config.cmake.j2",
        f"{name}.pc": "model.pc.j2",
    }
    erratum_option = FIX_ERRATUM_843419 if can_run_on_cortex_a53(manifest.architecture, manifest.features) else None
    for file, template in templates.items():
        (directory / file).write_text(sources.render(template, manifest, erratum_option=erratum_option))
    return [*files, *templates]


class Linker:
    """Compiles the objects in a temporary `directory`. Each method then creates one file there and returns its name."""

    def __init__(
        self, program: Program, code: MachineCode, manifest: Manifest, directory: Path, cc: str | None = None
    ) -> None:
        self._manifest, self._directory = manifest, directory
        self._format = manifest.platform.object_format
        self._toolchain = Toolchain(manifest.triple, manifest.libc, cc)
        self._needs_builtins = any(_BUILTIN_REFERENCE.search(kernel_object) for kernel_object in code.objects)
        if manifest.weights == "embedded":
            if manifest.weights_bytes > _MAX_EMBEDDED_BYTES:
                raise Error(f"{manifest.weights_bytes:,} bytes of weights cannot be embedded: use weights='file'")
            (directory / manifest.weights_file).write_bytes(program.weights)
        self._toolchain.compile(render_model_source(program, manifest), "calls.o", directory)
        self._model_objects = ["calls.o"]
        for index, kernel_object in enumerate(code.rename_symbols(manifest.name)):
            self._model_objects.append(f"kernels{index}.o")
            (directory / self._model_objects[-1]).write_bytes(kernel_object)

    def link_shared_library(self) -> str:
        file = self._manifest.shared_library
        objects = [*self._model_objects, self._write_pool_object(self._toolchain)]
        arguments = ["-shared", self._format.library_name_option.format(file), *objects]
        self._toolchain.link(arguments, file, self._directory, needs_builtins=self._needs_builtins)
        return file

    def create_static_library(self) -> str:
        """The thread pool is a separate archive member, so a program with several libraries links one copy."""
        file = self._manifest.static_library
        merge_arguments = [*self._format.merge_command, *self._model_objects, "-o", "model.o"]
        processes.run([processes.ZIG, *merge_arguments], self._directory)
        pool = [] if self._manifest.libc == "none" else [self._write_pool_object(self._toolchain)]
        processes.run([processes.ZIG, "ar", "rcsD", file, "model.o", *pool], self._directory)
        return file

    def link_runner(self) -> str:
        """A dynamically linked runner requires `link_shared_library` to have been called."""
        is_static = self._manifest.has_static_runner
        toolchain = replace(self._toolchain, libc=self._manifest.platform.static_libc) if is_static else self._toolchain
        toolchain.compile(sources.render("runner.c.j2", self._manifest), "runner.o", self._directory)
        if is_static:
            link_inputs = ["runner.o", "-static", *self._model_objects, self._write_pool_object(toolchain)]
        else:
            link_inputs = ["runner.o", self._manifest.shared_library, self._format.library_path_option]
        needs_builtins = is_static or self._manifest.architecture == "armv7a"
        toolchain.link(link_inputs, self._manifest.runner, self._directory, needs_builtins=needs_builtins)
        return self._manifest.runner

    def _write_pool_object(self, toolchain: Toolchain) -> str:
        (self._directory / "pool.o").write_bytes(_compile_pool(toolchain))
        return "pool.o"


@cache
def _compile_pool(toolchain: Toolchain) -> bytes:
    with processes.create_temporary_directory() as directory:
        toolchain.compile(render_pool_source(toolchain.platform), "pool.o", directory)
        return (directory / "pool.o").read_bytes()
