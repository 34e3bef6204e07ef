test('get-data', python, args: ['-B', files('get_data_test.py')], suite: 'scripts', timeout: 300)
if get_option('examples')
  test('cnn', python, args: ['-B', files('cnn_test.py'), examples['cnn']], suite: 'scripts', timeout: 300)
endif
