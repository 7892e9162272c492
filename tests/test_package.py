"""k3jax as it is installed, and what importing it costs."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

import k3jax
from tests.helpers import GOLDEN, ROOT

SERVING = {"fastapi", "starlette", "uvicorn", "prometheus_client", "llguidance"}
AGENTS = {"e2b", "mcp", "openai"}
DATA = {"grain", "pyarrow", "rustbpe", "ml_collections", "tensorboardX"}


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def loaded_by(code):
    report = "import sys, json; print(json.dumps([x.split('.')[0] for x in sys.modules]))"
    done = run(sys.executable, "-c", f"{code}\n{report}", cwd=ROOT)
    return set(json.loads(done.stdout.splitlines()[-1]))


def test_importing_and_help_load_only_the_standard_library():
    code = "import k3jax.cli.main\ntry: k3jax.cli.main.main(['--help'])\nexcept SystemExit: pass"
    assert loaded_by(code) - loaded_by("") - sys.stdlib_module_names == {"k3jax"}


def test_the_models_names_start_no_backend_and_load_no_other_jobs_library():
    code = (
        "from k3jax import Engine, create_model, generate, load, load_tokenizer, probe, save\n"
        "import jax._src.xla_bridge as bridge; assert not bridge.backends_are_initialized()"
    )
    assert not loaded_by(code) & (SERVING | AGENTS | DATA)


@pytest.mark.parametrize(
    ("library", "command", "extra"),
    [
        ("uvicorn", f"serve --model={GOLDEN}/k3-text", "serve"),
        ("openai", "agent --url=http://127.0.0.1:0/v1 --tasks=sample:edit", "agents"),
    ],
)
def test_a_missing_extra_gives_its_install_command(tmp_path, library, command, extra):
    code = f"import sys, k3jax.cli.main as cli; sys.modules['{library}'] = None; exit(cli.main())"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "status": 1}
    [line] = run(sys.executable, "-c", code, *command.split(), **options).stderr.splitlines()
    assert f"pip install 'k3jax[{extra}]'" in line and sys.executable in line


def test_the_version_is_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert k3jax.__version__ == project["version"]


@pytest.fixture(scope="module")
def environment():
    """With uv on its PATH, and nothing that leads to this clone or its environment."""
    path = f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("uv", path=path):
        pytest.skip("uv is not installed; run `make setup`")
    kept = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    kept.pop("XDG_CACHE_HOME")  # uv's cache is there, and has most of the libraries already.
    return kept | {"PATH": path}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, environment):
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--python", sys.executable, "--out-dir", folder, ROOT, env=environment)
    return next(folder.glob("*.whl"))


def files_in(wheel):
    return {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}


@pytest.mark.slow
@pytest.mark.ci
def test_the_wheel_has_the_two_packages_whole_and_nothing_else(wheel):
    def sources(folder):
        paths = (x for x in (ROOT / folder).rglob("*") if "__pycache__" not in x.parts)
        return {x.relative_to(ROOT).as_posix() for x in paths if x.is_file()}

    presets = {f"k3jax/{name}" for name in sources("configs")}
    assert files_in(wheel) == sources("k3jax") | sources("pallas_kernels") | presets
    assert {"k3jax/py.typed", "pallas_kernels/py.typed"} < files_in(wheel)


@pytest.mark.slow
@pytest.mark.ci
def test_the_wheel_trains_with_no_extra_and_says_how_to_get_one(wheel, environment, tmp_path):
    """With the newest libraries that it allows, which are what users get, not the locked ones."""
    options = {"env": environment, "cwd": tmp_path}
    run("uv", "venv", "--python", sys.executable, "env", **options)
    run("uv", "pip", "install", "--python", tmp_path / "env", wheel, **options)

    command = tmp_path / "env/bin/k3jax"
    trained = run(command, "train", "--config.steps=2", "--config.eval.max_tokens=128", **options)
    assert "Sample:" in trained.stdout and (tmp_path / "runs/tiny/checkpoints/2").is_dir()

    refusal = run(command, "serve", status=1, **options).stderr
    run(*shlex.split(refusal.partition("run: ")[2]), **options)
    refusal = run(command, "serve", "--port=-1", status=1, **options).stderr
    assert "--port must be" in refusal


@pytest.mark.slow
def test_the_readmes_example_passes_a_type_checker_that_knows_the_names(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    script = tmp_path / "script.py"
    script.write_text(f"{example}typed: k3jax.Tokenizer = tokenizer\nk3jax.lode\n")
    errors = run(sys.executable, "-m", "mypy", script, cwd=ROOT, status=1).stdout
    assert "Found 1 error" in errors and '"lode"' in errors


@pytest.mark.slow
def test_a_git_url_installs_the_same_files(wheel, environment, tmp_path):
    clone, target = tmp_path / "clone", tmp_path / "target"
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in filter(lambda name: (ROOT / name).exists(), names.splitlines()):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
        run("git", *step.split(), cwd=clone)
    where = ("--python", sys.executable, "--no-deps", "--target", target)
    run("uv", "pip", "install", *where, f"git+{clone.as_uri()}", env=environment)
    installed = {x.relative_to(target).as_posix() for x in target.rglob("*") if x.is_file()}
    assert {x for x in installed if x.startswith(("k3jax/", "pallas_"))} == files_in(wheel)


def test_a_jax_with_no_triton_backend_loads_everything_and_keeps_hoppers_kernels():
    code = """
import sys
import jax.experimental.pallas
sys.modules["jax.experimental.pallas.triton"] = None
import jax, k3jax, k3jax.checking.cases, pallas_kernels
from k3jax.model.accounting import describe_kernels
from k3jax.planning.meshes import planned_mesh
from k3jax.planning.topology import absent_devices
sizes = {"vocab_size": 8, "kda_head_size": 128, "expert_width": 128}
config = k3jax.ModelConfig(**sizes, layers="KM", dtype="bfloat16")
with planned_mesh(absent_devices("h100:1", on_paper=True), {}):
    print(describe_kernels(config))
with planned_mesh(absent_devices("a100:1", on_paper=True), {}):
    print(describe_kernels(config))
    model = jax.eval_shape(lambda: k3jax.create_model(config))
    assert "pallas_call" not in str(jax.make_jaxpr(lambda model: model([[1] * 8]))(model))
"""
    on_h100, on_a100 = run(sys.executable, "-c", code, cwd=ROOT).stdout.splitlines()
    assert on_h100.count(" hopper") == 3
    assert on_a100.count("xla (the GPU kernel needs Pallas's Triton backend") == 3
    assert not loaded_by("import k3jax.checking.cases") & DATA
