"""The walks. None of them knows a container type: they ask each class's plan."""
