"""The base class of `Run` that has a method for each analysis. Its types are in the stub file."""

from steplens.api.results import METHODS

AnalysisMethods = type("AnalysisMethods", (), METHODS)
