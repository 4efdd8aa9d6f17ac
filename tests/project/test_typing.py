from tests.support import run_python


def test_types_flow():
    assert "Success" in run_python("-m", "mypy", "tests/project/typed_usage.py", timeout=550)
