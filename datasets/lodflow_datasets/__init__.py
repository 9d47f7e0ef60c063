"""Sources, transforms, record files and loading. Users import these from `lodflow.datasets`."""
