"""How the libraries are compiled and linked on each system. Our own builds and a folder's CMake file both read this."""

from dataclasses import dataclass

# No flag here lets the compiler change a result: NaN, infinities and rounding stay as ATen has them.
_COMMON = ("-std=c++20", "-fPIC", "-fvisibility=hidden", "-O2", "-fopenmp-simd", "-ffp-contract=off", "-pipe", "-w")
RUNTIME_FLAGS = (*_COMMON, "-ftree-vectorize")
FUNCTION_FLAGS = (*_COMMON, "-fno-math-errno", "-fno-trapping-math", "-fwrapv")


@dataclass(frozen=True)
class System:
    """How one system links. A library's file ends in `.so` on each, as those of Python's own extensions do."""

    # Its `CMAKE_SYSTEM_NAME`.
    name: str
    # Makes the output a shared library.
    shared: str
    # With a library's file name after it: what the libraries that link to it will look for.
    own_name: str
    # The search path that stands for a library's own folder.
    own_folder: str
    # What the runtime links to besides torch.
    libraries: tuple[str, ...]

    def link_flags(self, file_name: str) -> list[str]:
        return [self.shared, f"{self.own_name}{file_name}", f"-Wl,-rpath,{self.own_folder}"]


# By `sys.platform`.
SYSTEMS = {
    "linux": System("Linux", "-shared", "-Wl,-soname,", "$ORIGIN", ("dl",)),
    "darwin": System("Darwin", "-dynamiclib", "-Wl,-install_name,@rpath/", "@loader_path", ()),
}
