import pytest

from tests.support.commands import call, torchkiln
from tests.support.small import NEW, OLD
from tests.support.web import serve
from tests.support.wheels import HANDS_OVER, make_sdist, make_wheel, write_pages
from torchkiln.clients.process import ClientError
from torchkiln.clients.pypi import ExtraSources, Indexes, download_source
from torchkiln.files import sha256_file
from torchkiln.image.builder import Builder
from torchkiln.lockfile import Wheel, read_lock
from torchkiln.matrix.project import Project, host_platform

pytestmark = pytest.mark.ci


def fetch(small, text, *arguments, **options):
    small.write("requirements.txt", text)
    return small("fetch", "--requirements", "requirements.txt", *arguments, **options)


def added(small):
    lock = read_lock(small.root / f"requirements.locks/{NEW}-runtime-{host_platform()}.txt", Wheel)
    wheels = lock.difference(small.locks().wheels)
    assert all(small.store.has(wheel.sha256) for wheel in wheels)
    return [wheel.pin for wheel in wheels]


def test_only_what_the_cell_lacks_is_added_and_the_cells_pins_hold(small):
    small("lock", NEW).ok()
    small.publish("helper", "2.0")
    small.publish("mine", "1.0", requires=["helper", "torch"])
    fetch(small, 'mine\ntorch==2.1.0+cu121\npywin32; sys_platform == "win32"\ntiny<1; python_version < "3.12"').ok()
    assert added(small) == ["mine==1.0"]


@pytest.mark.release
def test_a_changed_file_is_locked_again_around_its_pins_unless_locked(small):
    small.publish("mine", "1.0")
    fetch(small, "mine").ok()
    small.publish("mine", "2.0")
    small.publish("more", "1.0")
    fetch(small, "mine\nmore", "--locked").refused(2, "stale")
    fetch(small, "mine\nmore").ok()
    assert added(small) == ["mine==1.0", "more==1.0"]


@pytest.mark.release
def test_a_conflict_names_both_pins_and_the_cell_that_fits(small):
    small("lock").ok()
    fetch(small, "\ntorch==2.0.0").refused(
        2, "requirements.txt:2 requires torch==2.0.0", "has torch==2.1.0", f"cell {OLD}"
    )
    small.publish("picky", "1.0", requires=["torch<2.1"])
    fetch(small, "picky").refused(2, "torch<2.1", "torch==2.1.0", f"cell {OLD}")
    fetch(small, "helper>5").refused(2, "helper>5", "no other cell is known to fit")


@pytest.mark.release
def test_an_old_projects_file_gets_the_matching_cell_suggested(tmp_path):
    (tmp_path / "old.txt").write_text("--extra-index-url https://download.pytorch.org/whl/cu113\ntorch==1.12.1+cu113\n")
    result = torchkiln("lock", "--requirements", tmp_path / "old.txt")
    result.refused(2, "torch==1.12.1+cu113", "torch==2.14.1", "cell 1.12.1-cuda11.3")


def test_a_private_index_with_its_password_in_the_environment(small, tmp_path):
    make_wheel(tmp_path / "private", "secret-sauce", "1.0")
    write_pages(tmp_path / "private")
    with serve(tmp_path / "private", login="ci:s3cret") as private:
        index = private.url.replace("//", "//ci:${TOKEN}@")
        fetch(small, f"--extra-index-url {index}/simple\nsecret_sauce", env={"TOKEN": "s3cret"}).ok()
    assert added(small) == ["secret-sauce==1.0"]
    assert not [file for file in small.root.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]


def test_a_hash_in_the_file_is_enforced(small):
    small.publish("mine", "1.0")
    fetch(small, f"mine==1.0 --hash=sha256:{'0' * 64}").refused(2, "does not list the hash")


@pytest.mark.release
def test_a_git_requirement_is_built_once_and_kept_beside_the_lock(small, tmp_path):
    repository = tmp_path / "repository"
    make_wheel(repository, "from-git", "1.0", requires=["helper"])
    for name, text in HANDS_OVER.items():
        (repository / name).write_text(text)
    for command in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "first"]):
        call("git", *command, cwd=repository).ok()
    fetch(small, f"git+{repository.as_uri()}").ok()
    repository.rename(tmp_path / "gone")
    small.publish("more", "1.0")
    fetch(small, f"git+{repository.as_uri()}\nmore").ok()
    assert added(small) == ["from-git==1.0", "more==1.0"]


def source_of(tmp_path, name, version, **options):
    wheel = make_wheel(tmp_path / "made", name, version, **options)
    return HANDS_OVER | {wheel.name: wheel.read_bytes()}


@pytest.mark.release
@pytest.mark.parametrize(
    ("text", "version"),
    [("deep", "2.0"), ("needs-deep", "2.0"), ("--prefer-binary\ndeep", "0.3"), ("--only-binary deep\ndeep", "0.3")],
)
@pytest.mark.parametrize("static", [False, True], ids=["metadata from a build", "static metadata"])
def test_a_newer_source_wins_over_an_old_wheel_as_with_pip(small, tmp_path, text, version, static):
    small.publish("deep", "0.3")
    small.publish("needs-deep", "1.0", requires=["deep"])
    metadata = {"PKG-INFO": "Metadata-Version: 2.2\nName: deep\nVersion: 2.0\n"} if static else {}
    small.publish_source("deep", "2.0", source_of(tmp_path, "deep", "2.0") | metadata)
    fetch(small, text).ok()
    assert added(small)[0] == f"deep=={version}"


@pytest.mark.release
def test_the_hash_of_a_source_distribution_is_enforced(small, tmp_path):
    small.publish_source("old", "1.0", source_of(tmp_path, "old", "1.0"))
    fetch(small, f"old==1.0 --hash=sha256:{'0' * 64}").refused(2, "requirements.txt:1", "cannot build a wheel")
    fetch(small, f"old==1.0 --hash=sha256:{sha256_file(small.site.root / 'old-1.0.tar.gz')}").ok()
    assert added(small) == ["old==1.0"]


@pytest.mark.release
def test_compiled_code_with_no_engine_is_refused_with_the_reason(small, tmp_path):
    small.publish_source("old", "1.0", source_of(tmp_path, "old", "1.0", tag=f"cp311-abi3-linux_{host_platform()}"))
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    fetch(small, "old", env=no_engine).refused(2, "requirements.txt:1", "compiled code", "no Docker daemon")


def test_a_private_source_never_comes_from_the_public_index(small, tmp_path):
    small.publish_source("sauce", "1.0", source_of(tmp_path, "sauce", "1.0", requires=["not-there"]))
    make_sdist(small.site.root / "private", "sauce", "1.0", source_of(tmp_path, "sauce", "1.0"))
    write_pages(small.site.root / "private")
    small.edit("[flavors", f'indexes = ["{small.site.url}/private/simple"]\n[flavors')
    fetch(small, "sauce").ok()
    assert added(small) == ["sauce==1.0"]


@pytest.mark.release
def test_a_private_index_that_fails_is_not_skipped(small, tmp_path):
    small.publish_source("sauce", "1.0", source_of(tmp_path, "sauce", "1.0"))
    with serve(tmp_path, login="ci:s3cret") as private, pytest.raises(ClientError, match="401"):
        indexes = Indexes(f"{small.site.url}/simple", ExtraSources((f"{private.url}/simple",)))
        download_source("sauce==1.0", (), indexes, tmp_path / "source")


@pytest.mark.release
@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("cut.tar.gz", "damaged"),
        ("page.zip", "damaged"),
        ("old-1.0.tar.gz#subdirectory=typo", "no pyproject.toml"),
        ("none.tar.gz?private_token=${TOKEN}", "404"),
    ],
)
def test_a_source_that_cannot_be_downloaded_or_unpacked(small, tmp_path, address, cause):
    small.publish_source("old", "1.0", source_of(tmp_path, "old", "1.0"))
    (small.site.root / "cut.tar.gz").write_bytes((small.site.root / "old-1.0.tar.gz").read_bytes()[:300])
    (small.site.root / "page.zip").write_text("<html>")
    refused = fetch(small, f"old @ {small.site.url}/{address}", env={"TOKEN": "s3cret"}).refused(2, cause)
    assert "s3cret" not in refused.err


@pytest.mark.release
def test_removing_config_settings_rebuilds_the_wheel(small, tmp_path):
    small.publish_source("old", "1.0", source_of(tmp_path, "old", "1.0"))
    assert all("build a wheel" in fetch(small, text).ok().err for text in ("old -C a=1", "old"))


def in_the_image(small):
    project = Project.load(small.root)
    builder = Builder(project, project.mirrors(["local"]), small.store, locked=True)
    recipe = builder.recipe(project.matrix.cell(), requirements=small.root / "requirements.txt")
    pins = [wheel.pin for wheel in recipe.wheels]
    return sorted(pin for pin in pins if not pin.startswith(("torch", "nvidia")))


@pytest.mark.release
def test_a_users_pin_moves_the_cells_libraries_and_only_as_far_as_needed(small):
    small.publish("helper", "2.0")
    small.publish("extra", "1.0")
    small.publish("tiny", "2.0", requires=["helper>=2", "extra"])
    small("lock", NEW).ok()
    assert "helper 2.0 -> 1.0, tiny 2.0 -> 1.0" in fetch(small, "helper<2").ok().err
    assert in_the_image(small) == ["helper==1.0", "tiny==1.0"]
    small.publish("more", "1.0")
    small.publish("helper", "1.5")
    fetch(small, "helper<2\nmore").ok()
    assert in_the_image(small) == ["helper==1.0", "more==1.0", "tiny==1.0"]
    fetch(small, "more").ok()
    assert in_the_image(small) == ["extra==1.0", "helper==2.0", "more==1.0", "tiny==2.0"]


@pytest.mark.release
def test_a_bare_name_gets_its_newest_version_though_a_library_must_move(small):
    small.publish("helper", "2.0")
    small("lock", NEW).ok()
    small.publish("factory", "0.1", requires=["helper"])
    small.publish("factory", "0.9", requires=["helper<2"])
    fetch(small, "factory").ok()
    assert in_the_image(small) == ["factory==0.9", "helper==1.0", "tiny==1.0"]


@pytest.mark.release
def test_only_a_cell_that_resolves_is_named(small, tmp_path):
    small("lock").ok()
    small.publish_source("old", "1.0", source_of(tmp_path, "old", "1.0"))
    small.publish("picky", "1.0", requires=["torch<2", "old"])
    for cell in (NEW, OLD):
        fetch(small, "picky", cell).refused(2, "torch<2", "no other cell is known to fit")


@pytest.mark.release
def test_a_constraint_of_the_cell_that_is_in_the_way_is_named(small):
    small.publish("helper", "2.0")
    small.edit('min_driver = "525', 'constraints = ["helper<2"]\nmin_driver = "525')
    fetch(small, "helper>=2").refused(2, "change `helper<2` in the cell's `constraints`")


@pytest.mark.release
def test_a_local_wheel(small):
    wheel = make_wheel(small.root / "vendor", "vendored", "1.0", tag=f"cp312-cp312-linux_{host_platform()}")
    fetch(small, f"./vendor/{wheel.name}").ok()
    assert added(small) == ["vendored==1.0"]


@pytest.mark.release
def test_the_hash_of_a_url_is_enforced(small):
    wheel = small.publish("mine", "1.0")
    fetch(small, f"mine @ {small.site.url}/{wheel.name} --hash=sha256:{'0' * 64}").refused(2, "cannot build a wheel")


@pytest.mark.release
def test_torchaudio_is_held_to_the_cells_torch(small):
    for version in ("2.1.0", "2.2.0"):
        small.publish("torchaudio", version)
    fetch(small, "torchaudio").ok()
    assert added(small) == ["torchaudio==2.1.0"]


def test_a_private_package_never_comes_from_the_public_index(small):
    small.publish("sauce", "9.0")
    make_wheel(small.site.root / "private", "sauce", "1.0")
    write_pages(small.site.root / "private")
    small.edit("[flavors", f'indexes = ["{small.site.url}/private/simple"]\n[flavors')
    fetch(small, f"--extra-index-url {small.site.url}/other\nsauce>=2").refused(2, "sauce")
    fetch(small, "sauce").ok()
    assert added(small) == ["sauce==1.0"]
