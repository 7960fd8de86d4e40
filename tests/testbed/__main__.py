"""Real servers for tests and benchmarks. Needs root on Debian 12.

python -m tests.testbed install           install the servers' programs
python -m tests.testbed run COMMAND...    install them, then run COMMAND in a private network
"""

import sys

from tests.testbed import image, network, programs


def main(arguments):
    match arguments:
        case ["install"]:
            programs.install()
            image.environment()
            return 0
        case ["run", *command] if command:
            programs.install()
            image.libraries()
            return network.run(command)
    print(__doc__, file=sys.stderr)
    return 2


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (programs.InstallError, PermissionError) as error:
        sys.exit(str(error))
