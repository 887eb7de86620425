from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.lab.plugin"]

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
