# `buf lint protos` checks the public API.
version: v2
lint:
  use: [STANDARD, COMMENTS]
  except:
    - PACKAGE_DIRECTORY_MATCH # the files sit beside their Python stubs
    - DIRECTORY_SAME_PACKAGE
    - SERVICE_SUFFIX # the service's name is public
  ignore: [group_wire] # internal
breaking:
  use: [FILE]
  ignore: [group_wire]
