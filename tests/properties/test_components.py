"""Every registered component passes its checks."""

from gameopt import testing

test_component = testing.component_tests()
