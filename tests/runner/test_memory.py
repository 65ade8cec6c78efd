import psutil
import pytest

from algoray.runner.system.memory import usable_memory
from tests.submitting import write

SLURM_ON_VERSION_2 = {
    "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
    "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
    "sys/fs/cgroup/slurm/job_7/memory.max": "8000\n",
    "sys/fs/cgroup/slurm/job_7/memory.current": "7000\n",
    "sys/fs/cgroup/slurm/job_7/memory.stat": "anon 4000\ninactive_file 2000\nactive_file 1000\n",
}
# A container sees its own group at the top, under the name that it has on the host.
DOCKER_ON_VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "8000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "7000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 3000\n",
}


@pytest.mark.parametrize("files", [SLURM_ON_VERSION_2, DOCKER_ON_VERSION_1])
def test_room_is_that_of_the_job(files, tmp_path):
    assert usable_memory(write(tmp_path, files)) == (8000, 4000)


def test_without_cgroups_it_is_the_machines(tmp_path):
    assert usable_memory(tmp_path).total_bytes == psutil.virtual_memory().total
    assert 0 < usable_memory().available_bytes <= usable_memory().total_bytes
