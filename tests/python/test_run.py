"""`python -m gatherops run`."""

import pytest

from gatherops.__main__ import main
from support import run_python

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
    command = "-m", "gatherops", "run", "--without", "mx_driving", "train.py", "-m", "--help"
    process = run_python(*command, status=7, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert process.stdout == "gatherops.compat._torchsparse.utils ['-m', '--help'] True\n"
    said = [line for line in process.stderr.splitlines() if line.startswith("gatherops")]
    assert said == [f"gatherops: standing in for {x}" for x in ("MinkowskiEngine", "torchsparse")]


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
