"""The C++ back end for CPUs."""

from pkgutil import extend_path

# Run from inside a checkout, this package is the source folder, while the compiled module lies in
# the installed copy.
__path__ = extend_path(__path__, __name__)
