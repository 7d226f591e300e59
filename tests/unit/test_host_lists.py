"""The ways in which users and schedulers write hosts and their slots."""

import re

import pytest

from optuna_mn import Cluster, _host_names


def slots(hosts):
    return list(Cluster("mpi", hosts=hosts).hosts.items())


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a,b", "a b"),
        ("gpu[08-10,12],cpu3", "gpu08 gpu09 gpu10 gpu12 cpu3"),
        ("n[9-10]", "n9 n10"),
        ("r[1-2]n[3,5].x", "r1n3.x r1n5.x r2n3.x r2n5.x"),
        ("10.0.0.[1, 3]", "10.0.0.1 10.0.0.3"),
    ],
)
def test_ranges_are_expanded_in_order(text, names):
    assert _host_names.expand(text) == names.split()


@pytest.mark.parametrize(
    "hosts",
    ["n01:8,n02:8,m:2", "n[01-02]:8, m : 2,", "n[01,02]:8 m:2", {"n[01-02]": 8, "m": 2}],
)
def test_a_list_is_read_in_its_spellings(hosts):
    assert slots(hosts) == [("n01", 8), ("n02", 8), ("m", 2)]


@pytest.mark.parametrize(
    "text",
    [
        "b:2\na:1\n",
        "b slots=2\na slots=1 max_slots=4",
        "b\nb\na\n",
        "b\na\nb\n",
        "b\t2\na 1\n",
        "\ufeff# The rack.\r\n\r\n  b : 2  # Two GPUs.\r\na SLOTS = 1\r\n",
        "b:2\ra\r",
    ],
)
def test_a_host_file_is_read_in_its_spellings(tmp_path, text):
    (path := tmp_path / "job:7.hosts").write_bytes(text.encode())

    assert slots(path) == slots(str(path)) == [("b", 2), ("a", 1)]


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ("hosts.txt", "'hosts.txt' in `hosts` is neither a file that exists nor a host with"),
        ("", "neither a file"),
        ("a:8,b", "'b' in `hosts` is neither"),
        ("a:0", "above 0"),
        ("n[1-2]:1,n2:1", "n2 is in `hosts` twice"),
        ("n[4-1]:1", "must hold numbers or rising ranges"),
        ("n[1-2:1", "is not a host's name"),
        ("-oProxyCommand=x:1", "is not a host's name"),
        ("n[1-99999999999]:1", "limit of 100,000 hosts"),
        ("r[1-999]n[1-999]:1", "limit of 100,000 hosts"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(hosts, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        slots(hosts)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:1\n\nb slots=many\n", "Line 3 of the host file .*'b slots=many' is not a host and"),
        ("a:0\n", "Line 1 "),
        ("a,8\n", "Line 1 "),
        ("a b\n", "Write one host on each line"),
        ("$(reboot)\n", "is not a host's name"),
        ("# Nothing.\n", "names no host"),
    ],
)
def test_a_bad_host_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "hosts").write_text(text)

    with pytest.raises(ValueError, match=message):
        slots(tmp_path / "hosts")


def test_a_host_file_that_is_missing_or_endless_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="cannot be read: No such file"):
        slots(tmp_path / "hosts")
    with pytest.raises(ValueError, match="past the limit of 50,000,000 characters"):
        slots("/dev/zero")
