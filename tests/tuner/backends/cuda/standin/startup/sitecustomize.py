"""Python imports this as it starts, so measuring workers get the stand-in driver too."""

from tests.tuner.backends.cuda.standin import driver, twins

driver.install()
twins.install()
