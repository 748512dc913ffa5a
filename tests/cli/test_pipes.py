import json
import subprocess
import sys


def test_a_workload_may_come_through_a_pipe(tmp_path):
    flags = ["--quick", "--trials", "1", "--json", "--out", tmp_path, "--workload", "/dev/stdin"]
    subprocess.run(
        [sys.executable, "-m", "tuner", *flags],
        input=b"batch,heads,q_len,head_dim,dtype\n1,2,24,32,fp32\n",
        check=True,
    )
    (lookup,) = tmp_path.glob("*.json")
    assert [entry["problem"]["q_len"] for entry in json.loads(lookup.read_text())["entries"]] == [
        24
    ]
