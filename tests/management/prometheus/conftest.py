from tests.support.restarting import data_dir, ending, faults, faults_library, start  # noqa: F401
