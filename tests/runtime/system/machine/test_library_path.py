from kiln.system.machine import has_compat_driver, system_cuda_dirs


def test_tells_a_toolkit_from_a_driver_a_wheel_and_a_compat_package(tmp_path):
    libraries = ["cuda/lib64/libcudnn.so.8", "nvidia/lib64/libcuda.so.1", "site-packages/cu/libcublas.so.13"]
    paths = [tmp_path / name for name in [*libraries, "cuda/compat/libcuda.so.1"]]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
    toolkit, driver, wheel, compat = (str(path.parent) for path in paths)
    search_path = f"{driver}:{toolkit}::{wheel}:{toolkit}:{tmp_path}/absent"
    assert system_cuda_dirs(search_path) == (toolkit,)
    assert not has_compat_driver(search_path)
    assert has_compat_driver(f"{compat}:{search_path}")
