from gameopt import testing

test_component = testing.component_tests("example")
