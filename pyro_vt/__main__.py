"""``python -m pyro_vt`` is the ``pyro-vt`` command."""

from pyro_vt.cli import main

main()
