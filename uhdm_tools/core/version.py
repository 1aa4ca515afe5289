"""The release number. It is defined here so that a source checkout that is not installed knows it too."""

VERSION = "0.1.0"
