from . import launch


def pytest_report_header():
    return f"vLLM's model runner: {'V2' if launch.IS_V2 else 'V1'}"
