"""Telling people what their data is: before a build, at its end and afterwards."""
