"""`python -m gatherops run`."""

import json
import textwrap
from unittest import mock

import pytest

from gatherops.__main__ import main
from helpers import run_python

TRAIN = """
import multiprocessing, sys
import MinkowskiEngine as ME
import MinkowskiEngine.MinkowskiOps as ops
from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
from MinkowskiEngine.modules.resnet_block import BasicBlock

def work(queue):
    from torchsparse.utils.quantize import sparse_quantize
    queue.put(sparse_quantize.__module__)

if __name__ == "__main__":
    assert isinstance(ME.MinkowskiConvolution, type)
    assert ops.cat is ME.cat and ME.utils.sparse_collate
    import mmcv._ext, importlib.util
    assert mmcv._ext.compiled and not importlib.util.find_spec("mx_driving")
    processes = multiprocessing.get_context("spawn")
    queue = processes.Queue()
    processes.Process(target=work, args=(queue,)).start()
    print(queue.get(timeout=300), sys.argv[1:], sys.customized)
    sys.exit(7)
"""


def test_a_script_and_its_spawned_workers_get_the_drop_ins(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv" / "_ext.py").write_text("compiled = True")
    command = "-m", "gatherops", "run", "--without", "mx_driving", "--torchsparse", "1.4"
    command += "train.py", "-m", "--help"
    process = run_python(*command, status=7, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert process.stdout == "gatherops.compat._torchsparse.utils ['-m', '--help'] True\n"
    said = [line for line in process.stderr.splitlines() if line.startswith("gatherops")]
    names = "MinkowskiEngine", "mmcv._ext", "torchsparse"
    assert said[:-1] == [f"gatherops: standing in for {name}" for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [["torchrun"], ["-m", "torch.distributed.run"]], ids=str)
def test_every_rank_gets_them(tmp_path, launcher):
    (tmp_path / "rank.py").write_text(
        "import cumm.tensorview, spconv.pytorch as s; print(s.SubMConv3d.__module__)"
    )
    arguments = "--standalone", "--nproc-per-node=2", "rank.py"
    process = run_python("-m", "gatherops", "run", *launcher, *arguments, cwd=tmp_path)
    assert process.stdout.count("gatherops.compat") == 2


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "name a script"), (["absent.py"], "there is no script")]
)
def test_a_missing_program_is_named(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def metadata(name, version):
    return {f"site/{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}


def run_program(folder, files, code, *options):
    """With `site` as the installed libraries. Returns what `run` said before its last line."""
    write(folder, files | {"work/train.py": textwrap.dedent(code)})
    command = "-m", "gatherops", "run", *options, "train.py"
    process = run_python(*command, cwd=folder / "work", PYTHONPATH=str(folder / "site"))
    return [x[11:] for x in process.stderr.splitlines() if x.startswith("gatherops: ")][:-1]


def test_what_we_lack_comes_from_the_installed_library(tmp_path):
    files = metadata("torchsparse", "1.4.0") | {
        "site/torchsparse/__init__.py": "import its_broken_backend",
        "site/flash_attn/__init__.py": "flash_attn_func = extra = 'theirs'",
        "site/flash_attn/losses/cross_entropy.py": "from flash_attn import flash_attn_func",
        "site/flash_attn/ops/triton/layer_norm.py": "",
    }
    code = """
        import flash_attn.losses.cross_entropy as loss, flash_attn.ops.triton.layer_norm
        import flash_attn_2_cuda, os, torchsparse
        assert loss.flash_attn_func.__module__.startswith("gatherops.")
        assert flash_attn.extra == "theirs" and not hasattr(flash_attn, "absent")
        assert callable(flash_attn_2_cuda.varlen_bwd)
        assert os.environ["XFORMERS_IGNORE_FLASH_VERSION_CHECK"] == "1"
        assert torchsparse.SparseTensor and not hasattr(torchsparse, "backend")
    """
    said = run_program(tmp_path, files, code)
    assert said == ["standing in for flash_attn", "standing in for torchsparse"]


def test_the_programs_own_modules_and_other_versions_stay_if_they_import(tmp_path):
    files = metadata("flash_attn", "2.0.4") | {
        "site/flash_attn/__init__.py": "theirs = True",
        "work/mx_driving.py": "theirs = True",
        "work/spconv/__init__.py": "from spconv.pytorch import theirs",
        "work/spconv/pytorch.py": "theirs = True",
        "work/MinkowskiEngine/__init__.py": "import MinkowskiEngine.utils, its_unbuilt_backend",
        "work/MinkowskiEngine/utils.py": "",
    }
    code = """
        import importlib.metadata, importlib.util
        assert importlib.metadata.version("flash-attn") == "2.0.4"
        import flash_attn, mx_driving, spconv, MinkowskiEngine as ME
        assert all(vars(module)["theirs"] for module in (flash_attn, mx_driving, spconv))
        assert ME.utils.sparse_collate.__module__.startswith("gatherops.")

        assert importlib.util.find_spec("torchsparse") is None
        try:
            import torchsparse
        except ImportError as error:
            assert isinstance(error, ValueError) and "run --torchsparse 1.4" in str(error)
        else:
            raise AssertionError
    """
    assert run_program(tmp_path, files, code) == [
        "leaving flash_attn, as its version 2.0 has another interface",
        "leaving spconv, as the program has its own",
        "standing in for MinkowskiEngine",
    ]


def test_installed_libraries_come_first_on_a_card_that_we_cannot_use(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("gatherops._C.cuda_refusal", lambda: "the card is sm_61")
    monkeypatch.setattr("os.execve", execve := mock.Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit):
        main(["run", __file__])
    assert "sm_61" in json.loads(execve.call_args.args[2]["_GATHEROPS_RUN"])["yields"]["spconv"]
